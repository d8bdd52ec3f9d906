"""What every package may use: errors, output, files, the Hub, and workarounds for our libraries."""
