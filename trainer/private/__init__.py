"""Every use of another library's private names, each with its reason. tests/private/ has a test for each."""
