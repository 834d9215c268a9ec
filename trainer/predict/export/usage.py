"""The few lines that use an export, for its card. They are run from the export's folder."""

from pathlib import Path
from typing import Any

from trainer.checkpoint.manifest import ADAPTER_CONFIG
from trainer.predict.export.exporter import OnnxInputs


def of_weights(folder: Path) -> str:
    if (folder / ADAPTER_CONFIG).exists():
        return 'from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, ".")'
    return """from pathlib import Path

from safetensors.torch import load_file

files = Path().glob("*model*.safetensors")
model.load_state_dict({name: tensor for file in files for name, tensor in load_file(file).items()})"""


def of_the_trainer() -> str:
    return (
        'import trainer\n\ntrained = trainer.load(".")\nprint(trained.model)  # trained.predict(...) takes raw inputs'
    )


def of_onnx(predictor: Any, inputs: OnnxInputs) -> str:
    imports = f"import numpy as np\nimport onnxruntime\n{inputs.imports}".rstrip()
    result = "print(session.run(None, inputs)[0])"
    if predictor.classes:
        imports = f"import json\n\n{imports}"
        result = """classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
probabilities = session.run(None, inputs)[0][0]
print(classes[probabilities.argmax()], probabilities.max())"""
    return f'{imports}\n\nsession = onnxruntime.InferenceSession("model.onnx")\n{inputs.lines}\n{result}'
