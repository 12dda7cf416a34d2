"""Looking at data: the web page of `packlake view`, contact sheets, and drawn pictures to practise on."""
