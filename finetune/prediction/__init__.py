"""`finetune predict`: a file of questions in, and a file of answers out."""
