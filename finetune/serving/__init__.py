"""`finetune serve`: a model behind the endpoints of OpenAI."""
