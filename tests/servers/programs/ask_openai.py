"""Asks the server at a port through the official client, and prints what it said."""

import json
import sys

from openai import OpenAI

client = OpenAI(base_url=f"http://127.0.0.1:{sys.argv[1]}/v1", api_key="unused", max_retries=0)
(model,) = client.models.list()
greedy = {"model": model.id, "temperature": 0}
chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, **greedy}
response = {"input": "Hello", "max_output_tokens": 8, **greedy}

answers = {
    "model": model.id,
    "chat": client.chat.completions.create(**chat).choices[0].message.content,
    "chat pieces": [
        choice.delta.content
        for chunk in client.chat.completions.create(stream=True, **chat)
        for choice in chunk.choices
        if choice.delta.content
    ],
    "completion": client.completions.create(prompt="Hello", max_tokens=8, **greedy).choices[0].text,
    "response": client.responses.create(**response).output_text,
    "response pieces": [
        event.delta
        for event in client.responses.create(stream=True, **response)
        if event.type == "response.output_text.delta"
    ],
    "embedding": client.embeddings.create(model=model.id, input="Hello").data[0].embedding,
}
print(json.dumps(answers))
