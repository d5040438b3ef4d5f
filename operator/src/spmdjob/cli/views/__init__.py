"""What the command shows. No I/O. Users' text is never read as markup."""
