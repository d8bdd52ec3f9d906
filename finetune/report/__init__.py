"""`report.html`, the page that describes a run."""
