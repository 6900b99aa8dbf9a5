"""The scenario of each seed. A pool's workers import this, and cannot import a `__main__`."""

import traceback

from tests import sabotage
from tests.simulation.scenario import Scenario
from tests.simulation.standby import StandbyScenario

FAULTS = {fault.__name__: fault for fault in (*Scenario.FAULTS, *StandbyScenario.FAULTS)}


def scenario(seed, fault_name, log=lambda _: None):
    """One run in four has standbys, unless its only fault decides that."""
    if fault := FAULTS.get(fault_name):
        return (Scenario if fault in Scenario.FAULTS else StandbyScenario)(seed, [fault], log)
    kind = StandbyScenario if seed % 4 == 3 else Scenario
    return kind(seed, kind.FAULTS, log)


def attempt(without, fault_name, seed):
    """The failure, if any."""
    if without:
        sabotage.turn_off(without)
    try:
        scenario(seed, fault_name).run()
    except Exception as error:
        return f"seed {seed}: {traceback.format_exception_only(error)[-1].strip()[:300]}"
    return None
