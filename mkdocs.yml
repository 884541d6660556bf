site_name: Parfocal
site_description: Train a model on your own images, learn how good it is, and deploy it.
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_if_no_docstring: true
            separate_signature: true
            show_signature_annotations: true
            show_overloads: false
            members_order: source
nav:
  - Start:
      - index.md
      - install.md
      - tutorial.md
      - concepts.md
  - How to:
      - how-to/defects.md
      - how-to/numbers.md
      - how-to/search.md
      - how-to/better.md
      - unlabelled.md
      - devices.md
      - how-to/gpus.md
      - extending.md
      - migration.md
  - Reference:
      - commands.md
      - python.md
      - recipes.md
      - recipe-reference.md
      - data.md
      - tables.md
      - scores.md
      - choosing.md
      - classification.md
      - weights.md
      - regression.md
      - recognition.md
      - dino.md
      - runs.md
      - report.md
      - predicting.md
      - export.md
      - quantization.md
      - layouts.md
      - fast-paths.md
      - platforms.md
      - performance.md
  - Other trainers:
      - migrating-from-mmpretrain.md
      - migrating-from-plsc.md
      - migrating-from-graphcore.md
      - migrating-from-jacinto.md
  - Developing:
      - architecture.md
      - tasks.md
