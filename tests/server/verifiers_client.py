"""Takes two turns with verifiers' training client, and prints them. It runs in its own venv."""

import asyncio
import json
import sys

from verifiers.v1.clients import TrainClientConfig, resolve_client
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.types import SamplingConfig

# The second has what a trainer adds: a limit, a salt, and what the client sends on later turns.
SAMPLINGS = {}, {"max_tokens": 5, "cache_salt": "step 3", "routed_experts_prompt_start": 9}


async def main(url, model):
    client = resolve_client(TrainClientConfig(base_url=url))
    body = {"model": model, "messages": [{"role": "user", "content": "Name a bird."}]}
    turns = []
    for sampling in SAMPLINGS:
        response = await client.get_response(ChatDialect(), body, SamplingConfig(**sampling))
        turns.append(response.tokens.model_dump() | {"finish_reason": response.finish_reason})
    await client.close()
    print(json.dumps(turns))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
