"""What differs between architectures, found from their structure and their behaviour."""
