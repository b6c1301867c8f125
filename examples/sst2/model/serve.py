"""Serves the text classifier in /inputs/weights: {"text": "..."} gives {"label": "POSITIVE"}."""

import os

import uvicorn
from fastapi import Body, FastAPI
from transformers import pipeline

classify = pipeline("text-classification", model="/inputs/weights")
app = FastAPI()


@app.post("/predict")
async def predict(text: str = Body(embed=True)) -> dict[str, str]:
    # Being async, calls take turns, which the tokenizer needs.
    return {"label": classify(text, truncation=True)[0]["label"]}


uvicorn.run(app, host="127.0.0.1", port=int(os.environ["HELDOUT_PORT"]), access_log=False)
