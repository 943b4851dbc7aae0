"""The kills that tests/unit runs. tests/system/exhaustive runs all the others."""

import fault_injection

MAIN_KILLS = [("on_step_end", "ddp"), ("write", "zero1")]
MAIN_SECOND_KILLS = [("replacement", fault_injection.kill, "ddp")]
