"""One file for each verb, imported only when it is used."""
