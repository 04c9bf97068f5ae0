site_name: Voxkin
site_description: Speaker verification in Python

theme:
  name: readthedocs
  highlightjs: false

extra_css: [tables.css]

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - verifying.md
      - add-a-voice-check.md
      - conversations.md
      - operating.md
      - streams.md
      - which-model.md
      - embedders.md
      - batch.md
      - training.md
      - calibrating.md
      - scale.md
      - library.md
  - Explanations:
      - scores.md
      - checks.md
      - reused-audio.md
      - long-recordings.md
      - prompts.md
      - threat-model.md
      - architecture.md
      - papers.md
  - Reference:
      - cli.md
      - api.md
      - api-algorithms.md
      - service.md
      - recipes.md
      - data.md
      - metrics.md
      - model-files.md
      - glossary.md
  - Measurements:
      - model-card.md
      - accuracy.md
      - performance.md

exclude_docs: hooks/

hooks:
  - docs/hooks/cli_reference.py
  - docs/hooks/recipe_reference.py

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.details
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: auto
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            separate_signature: true
            show_source: false
