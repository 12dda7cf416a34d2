"""Looking at data: contact sheets."""
