"""`yb-extract`, which says at each of a Replicat's sessions how many earlier ones it still holds."""

import gc

from yb_extract.cli.app import main
from yb_extract.replicat.delivery import Delivery

real_run = Delivery.run


async def run(self, *arguments):
    gc.collect()
    print("sessions held:", sum(type(one) is Delivery for one in gc.get_objects()) - 1, flush=True)
    return await real_run(self, *arguments)


Delivery.run = run
main()
