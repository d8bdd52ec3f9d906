"""A run as a model to serve: merged weights, GGUF and an Ollama Modelfile."""
