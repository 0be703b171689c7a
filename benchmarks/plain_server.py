"""The server that a user would write: FastAPI round `recommend`.

usage: python -m benchmarks.plain_server RUN PORT
"""

import sys
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

import dist_rec


class Request(BaseModel):
    user_id: str
    k: int = 10


def main(run: str, port: int) -> None:
    torch.set_num_threads(1)  # several requests run at once
    app, model = FastAPI(), dist_rec.ItemRecommender(run)

    @app.post("/v1/recommend")
    def recommend(request: Request) -> dict[str, Any]:
        return {"version": model.version, "items": model.recommend(request.user_id, request.k).to_list()}

    print(f"serving at http://127.0.0.1:{port}", file=sys.stderr, flush=True)
    uvicorn.run(app, port=port, log_level="warning", access_log=False)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
