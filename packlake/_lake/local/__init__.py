"""What all reading and writing needs of this machine: threads, retries, its disks and its cache folder."""
