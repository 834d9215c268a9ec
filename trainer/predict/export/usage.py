"""The few lines that use an export, for its card. They are run from the export's folder."""

from pathlib import Path
from typing import Any

import numpy as np

from trainer.checkpoint.adapter import ADAPTER_CONFIG
from trainer.predict.export import stock
from trainer.recipes.finetune.classify.predictor import TextPredictor
from trainer.recipes.image.predictor import ImagePredictor
from trainer.recipes.lm.predictor import LMPredictor
from trainer.recipes.lm.tokenizers import Characters
from trainer.recipes.tabular.onnx_columns import input_name
from trainer.recipes.tabular.predictor import TabularPredictor


def of_weights(folder: Path) -> str:
    if (folder / ADAPTER_CONFIG).exists():
        return 'from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, ".")'
    return """from pathlib import Path

from safetensors.torch import load_file

files = Path().glob("model*.safetensors")
model.load_state_dict({name: tensor for file in files for name, tensor in load_file(file).items()})"""


def of_the_trainer() -> str:
    return (
        'import trainer\n\ntrained = trainer.load(".")\nprint(trained.model)  # trained.predict(...) takes raw inputs'
    )


def of_onnx(predictor: Any) -> str:
    imports = "import numpy as np\nimport onnxruntime"
    if isinstance(predictor, ImagePredictor):
        imports += "\nfrom PIL import Image, ImageOps"
        inputs = f'{_image(predictor)}\ninputs = {{"pixels": np.asarray(image)[None]}}'
    elif isinstance(predictor, TextPredictor):
        imports += "\nfrom tokenizers import Tokenizer"
        inputs = f"""tokenizer = Tokenizer.from_file("tokenizer.json")
tokenizer.enable_truncation({predictor.encoder.context})
tokenizer.enable_padding(pad_id={predictor.tokenizer.pad_token_id})
batch = tokenizer.encode_batch([({_texts(predictor)})])
names = {dict(zip(predictor.encoder.names, ("ids", "attention_mask", "type_ids"), strict=False))!r}
inputs = {{name: np.array([getattr(text, part) for text in batch]) for name, part in names.items()}}"""
    else:
        inputs = _columns(predictor)
    result = "print(session.run(None, inputs)[0])"
    if predictor.classes:
        imports = f"import json\n\n{imports}"
        result = """classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
probabilities = session.run(None, inputs)[0][0]
print(classes[probabilities.argmax()], probabilities.max())"""
    return f'{imports}\n\nsession = onnxruntime.InferenceSession("model.onnx")\n{inputs}\n{result}'


def _image(predictor: ImagePredictor) -> str:
    size = predictor.centred.size
    larger = round(size / predictor.centred.kept)
    margin = (larger - size) // 2
    crop = f".crop(({margin}, {margin}, {margin + size}, {margin + size}))" if larger > size else ""
    return f"""image = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("RGB")
image = ImageOps.fit(image, ({larger}, {larger}), Image.Resampling.BICUBIC){crop}"""


def _texts(predictor: TextPredictor) -> str:
    return '"A text", "and its pair"' if len(predictor.columns) == 2 else '"A text"'


def _columns(predictor: TabularPredictor) -> str:
    features = predictor.features
    row: dict[str, Any] = {name: float(f"{fit['mean']:.4g}") for name, fit in features.numbers.items()}
    row |= {
        name: str(np.datetime64(round(date["parts"]["time"]["mean"]), "D")) for name, date in features.dates.items()
    }
    row |= {name: known[0] for name, known in features.categories.items()}
    lines = "".join(f"    {input_name(name)!r}: np.array([{value!r}]),\n" for name, value in row.items())
    return f'inputs = {{  # one entry a row; a gap is NaN or ""\n{lines}}}'


def of_transformers(predictor: Any, folder: Path) -> str:
    kind = f"AutoModelFor{stock.head_of(predictor)}"
    if isinstance(predictor, ImagePredictor):
        options = "".join(f", {name}={value}" for name, value in predictor.module.options.items())
        return f"""from PIL import Image, ImageOps
from transformers import AutoImageProcessor, {kind}

model, processor = {kind}.from_pretrained("."), AutoImageProcessor.from_pretrained(".")
{_image(predictor)}
inputs = processor(image, do_resize=False, do_center_crop=False, return_tensors="pt").to(model.dtype)
print(model.config.id2label[model(**inputs{options}).logits.argmax().item()])"""
    imports, names, loading = "", [kind, "AutoTokenizer"], f'model = {kind}.from_pretrained(".")'
    if is_adapter := stock.reader_of(folder) == "peft":
        imports, loading = "from peft import PeftModel\n", _adapter(predictor, kind)
        names += ["BitsAndBytesConfig"] if predictor.config.quantize else []
    if isinstance(predictor, TextPredictor):
        using = f"""inputs = tokenizer({_texts(predictor)}, truncation=True, return_tensors="pt").to(model.device)
print(model.config.id2label[model(**inputs).logits.argmax().item()])"""
    else:
        using = _generating(predictor)
        if is_adapter:
            names.append("GenerationConfig")
            loading += '\nbase.generation_config = GenerationConfig.from_pretrained(".")  # where it learnt to stop'
    imports += f"from transformers import {', '.join(names)}"
    return f'{imports}\n\n{loading}\ntokenizer = AutoTokenizer.from_pretrained(".")\n{using}'


def _adapter(predictor: Any, kind: str) -> str:
    settings = predictor.model.peft_config["default"]
    options = ({"revision": settings.revision} if settings.revision else {}) | stock.base_options(predictor)
    arguments = [repr(settings.base_model_name_or_path), *(f"{name}={value!r}" for name, value in options.items())]
    if predictor.config.quantize:
        rounding = ", ".join(f"{name}={value!r}" for name, value in stock.quantization(predictor).items())
        arguments.append(f"quantization_config=BitsAndBytesConfig({rounding})")
    lines = "".join(f"    {argument},\n" for argument in arguments)
    return f'base = {kind}.from_pretrained(\n{lines})\nmodel = PeftModel.from_pretrained(base, ".")'


def _generating(predictor: Any) -> str:
    prompt, length = "Once upon", "max_new_tokens=200"
    if isinstance(predictor, LMPredictor):
        length = f"max_length={predictor.config.context}"  # it has never seen a longer text
        if isinstance(predictor.tokenizer, Characters):
            prompt = next(filter(str.isalnum, known := predictor.tokenizer.characters), known[0])
    inputs = f'inputs = tokenizer({prompt!r}, return_tensors="pt")'
    if predictor.converses:
        inputs = """messages = [{"role": "user", "content": "Hello!"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")"""
    return f"""{inputs}
output = model.generate(**inputs.to(model.device), {length})
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
