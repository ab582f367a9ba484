"""Prompts of real text, since random tokens say nothing of how often drafts are right."""

import itertools

PASSAGE = (
    "The harbour of Selm was built where two rivers meet the sea. For most of the year its water "
    "is calm, and the fishing boats go out before dawn and return by noon. In autumn the wind "
    "turns to the north, and the boats stay behind the long stone wall that was raised after the "
    "great storm. The market stands at the end of that wall. It opens when the first boat has been"
    " unloaded, and it closes when the last crate is sold. Visitors often ask why the clock on its"
    " tower is ten minutes fast. The answer is that the ferry waits for nobody, and the council "
    "grew tired of hearing complaints. A path leads from the market up to the lighthouse, past "
    "gardens where beans and onions grow in the thin soil. From the top, on a clear day, one can "
    "see three islands and the smoke of the ferry as it makes its way between them."
)
TASKS = "Write a story about {}.", "Explain {} to a child.", "Write a poem on {}.", "Describe {}."
TOPICS = "the tides", "a lost key", "volcanoes", "an old bridge", "bees", "chess", "rain", "bread"

# The messages of each kind of workload, which are repeated if it has more requests.
TEXTS = {
    "edit": [f"Copy this text word for word, but change Selm to Varn.\n\n{PASSAGE}"],
    "open": [task.format(topic) for topic, task in itertools.product(TOPICS, TASKS)],
}
