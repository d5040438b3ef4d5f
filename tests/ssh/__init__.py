"""Jobs over ssh, on hosts with a real sshd."""
