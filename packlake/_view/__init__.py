"""Looking at data: contact sheets, and the web page of `packlake view`."""
