"""A recommender behind HTTP, with Flask. It has no authentication: keep it behind your own.

HGRU_GYM_RUN=runs/shop flask --app experiments/examples/http/app.py run
curl 'localhost:5000/recommend?user=user-7&item=item-3&exclude=item-9&k=5'
curl localhost:5000/events --json '{"user": "user-7", "item": "item-3"}'
"""

import os
from datetime import UTC, datetime

from flask import Flask, request

from hgru_gym import InputError, Recommender
from hgru_gym.runs import DEMO_RUN

app = Flask(__name__)
recommender = Recommender.load(os.environ.get("HGRU_GYM_RUN") or DEMO_RUN)


@app.get("/recommend")
def recommend():
    asked = request.args
    answer = recommender.recommend(
        asked.get("user"),
        asked.getlist("item"),
        asked.get("k", 5, type=int),
        exclude=asked.getlist("exclude"),
    )
    return [{"item": item, "score": score} for item, score in answer]


@app.post("/events")
def observe():
    event = request.get_json()
    if not isinstance(event, dict):
        raise InputError("An event is an object with a user and an item.")
    recommender.observe(event.get("user"), event.get("item"), datetime.now(UTC))
    return "", 204


@app.errorhandler(InputError)
def refuse(error):
    return {"error": str(error)}, 400
