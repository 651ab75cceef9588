"""A timestamp at the front of a system prompt spoils every hit. The alert finds it, and moving it back mends it.

Usage: python examples/polluted_prefix.py [MODEL]
"""

import sys

from prefixattn.cache import Alert, CachePolicy
from prefixattn.model import Engine

RULES = (
    "You answer questions for the customers of a bicycle shop. Be brief and friendly. The shop opens from nine to six "
    "on weekdays and from ten to four on Saturdays. A puncture is mended on the same day, and a full service takes "
    "three days. Never promise a price before a mechanic has seen the bicycle. Unused parts may be returned within "
    "thirty days with a receipt. If you do not know an answer, say so, and offer to have a mechanic call back."
)


def report(alert: Alert) -> None:
    print(f"Alert for {alert.tenant}: the hit rate is {alert.hit_rate:.0%}, and the last request {alert.miss}")


model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
engine = Engine.from_pretrained(model, policy=CachePolicy(window=4, alert_below=0.5, on_alert=report))

for tenant, layout in [("polluted", "Time: {now}. {rules}"), ("fixed", "{rules} Time: {now}.")]:
    for minute in range(6):
        system = layout.format(now=f"09:4{minute}", rules=RULES)
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "Are you open?"}]
        engine.generate([messages], max_new_tokens=4, tenant=tenant)
    print(f"Recent hit rate, {tenant}: {engine.stats(tenant).recent_hit_rate:.0%}")
