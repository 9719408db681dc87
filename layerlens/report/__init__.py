"""From tables to words: the summary, the verdict on a policy, and report.html."""
