"""What `tune` tries, how it proves a trial, and the file that it hands over."""
