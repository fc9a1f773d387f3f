"""The click commands, by subject. Their other imports are lazy, so that `--help` stays fast."""
