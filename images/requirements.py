"""Print what the project and the named extras require.

Installing these before the source is copied keeps them in a layer that a code change leaves alone.
"""

import sys
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]

for requirement in project["dependencies"]:
    # A training pod has no API rights, and so no use for the client's 126 MB.
    if "operator" in sys.argv or not requirement.startswith("kubernetes"):
        print(requirement)
for extra in sys.argv[1:]:
    print(*project["optional-dependencies"][extra], sep="\n")
