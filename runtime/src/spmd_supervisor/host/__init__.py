"""What a kubelet does for a pod, on a machine that has only sshd and Python.

The **agent** lives as long as one ssh connection, and does what the controller asks. The **keeper**
lives as long as the supervisor, whose parent it is. All that must outlast both is in the job's
folder, whose files a later release has to read.
"""
