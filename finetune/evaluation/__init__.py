"""`finetune eval`: a tuned model scored beside its base."""
