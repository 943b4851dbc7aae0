"""Takes the place of the dashboard agent in a private Ray, whose raylet runs this script.

That Ray has no dashboard, and the real agent's imports would delay its start. The raylet exits if
an agent does, so this one waits for the raylet's end.
"""

import os
import time

if __name__ == "__main__":
    raylet = os.getppid()
    while os.getppid() == raylet:
        time.sleep(1)
