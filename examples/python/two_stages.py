"""Tries two learning rates, continues from the better one, and prints the result. It fits in a notebook's cell."""

from finetune_client import Client

client = Client()
for name, rate in (("careful", 1e-4), ("bold", 1e-3)):
    client.submit("intents.yaml", {"training.learningRate": rate, "output.uri": f"pvc://work/{name}"}, name=name)

finished = [client.wait(name) for name in ("careful", "bold")]
best = min(finished, key=lambda job: job.status.progress.eval_loss)

second_stage = {"model.uri": f"job://{best.name}", "training.learningRate": 1e-4, "output.uri": "pvc://work/final"}
client.submit("intents.yaml", second_stage, name="final")
print(client.wait("final").status.message)
