site_name: accelerate-trainer
theme:
  name: readthedocs
extra_css:
  - site.css
hooks:
  - scripts/site_hooks.py
markdown_extensions:
  - toc:
      permalink: true
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  absolute_links: warn
  anchors: warn
nav:
  - Overview: index.md
  - Getting started:
      - tutorial.md
      - concepts.md
      - coming-from.md
      - project-photos.md
      - project-chat.md
      - project-pipeline.md
  - Your own training:
      - own-loop.md
      - own-model.md
      - evaluation.md
      - editing-the-loop.md
      - several-models.md
      - data.md
      - streams.md
  - Recipes:
      - recipes.md
      - finetuning.md
      - export.md
      - serve.md
  - Running:
      - resume.md
      - failures.md
      - diagnosis.md
      - errors.md
      - speed.md
      - devices.md
      - distributed.md
      - large-models.md
      - object-stores.md
  - Reference:
      - reference.md
      - checkpoints.md
      - benchmarks.md
  - The project:
      - changelog.md
      - contributing.md
      - architecture.md
