"""`finetune ui`: a page on which to start, watch, compare and try runs. The run folders are its only store."""
