"""The scenario of each seed. A pool's workers import this, and cannot import a `__main__`."""

import traceback

from tests import sabotage
from tests.simulation.persist import PersistScenario
from tests.simulation.scenario import Scenario
from tests.simulation.standby import StandbyScenario

KINDS = Scenario, StandbyScenario, PersistScenario
FAULTS = {fault.__name__: fault for kind in KINDS for fault in kind.FAULTS}


def scenario(seed, fault_name, log=lambda _: None):
    """One run in four has standbys and one in eight persists, unless its only fault decides."""
    if fault := FAULTS.get(fault_name):
        return next(kind for kind in KINDS if fault in kind.FAULTS)(seed, [fault], log)
    kind = StandbyScenario if seed % 4 == 3 else PersistScenario if seed % 8 == 5 else Scenario
    return kind(seed, kind.FAULTS, log)


def attempt(without, fault_name, seed):
    """The failure, if any."""
    if without:
        sabotage.turn_off(without)
    try:
        scenario(seed, fault_name).run()
    except Exception as error:
        return f"seed {seed}: {traceback.format_exception_only(error)[0].strip()[:300]}"
    return None
