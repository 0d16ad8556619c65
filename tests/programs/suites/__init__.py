"""Other projects' test cases. Each function here runs one shard of a suite."""
