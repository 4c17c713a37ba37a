"""Every call into the operating system, so that another one needs changes only here."""
