"""A KServe server whose model doubles its input. It is not ready while ./loading exists."""

import os

import kserve


class Doubler(kserve.Model):
    async def healthy(self):
        return not os.path.exists("loading")

    async def predict(self, payload, headers=None):
        doubled = payload.inputs[0].as_numpy() * 2
        output = kserve.InferOutput("doubled", list(doubled.shape), "INT64", doubled.tolist())
        return kserve.InferResponse("1", self.name, [output])


model = Doubler("doubler")
model.ready = True
kserve.ModelServer(http_port=int(os.environ["HELDOUT_PORT"]), enable_grpc=False).start([model])
