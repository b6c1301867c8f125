"""Asks the server at a port through KServe's own client, and prints what it said."""

import asyncio
import json
import sys

import kserve


async def ask(url):
    client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2", retries=0))
    request = kserve.InferRequest("doubler", [kserve.InferInput("x", [3], "INT64", [1, 2, 3])])
    reply = await client.infer(url, request, model_name="doubler")
    return {
        "live": await client.is_server_live(url),
        "ready": await client.is_server_ready(url),
        "model ready": await client.is_model_ready(url, "doubler"),
        "doubled": reply.outputs[0].as_numpy().tolist(),
    }


print(json.dumps(asyncio.run(ask(f"http://127.0.0.1:{sys.argv[1]}"))))
