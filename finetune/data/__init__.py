"""Files to records, records to conversations, conversations to tokens and labels, tokens to packs."""
