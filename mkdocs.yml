site_name: Tunery
site_description: Hyperparameter search that spends little compute and never loses work

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  icon:
    logo: material/tune
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight

extra_css: [site/style.css]
hooks: [docs/site/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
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
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Basics:
          - one-line.md
          - functions.md
          - commands.md
          - metric-files.md
          - init.md
          - spaces.md
          - suggest.md
          - results.md
          - resuming.md
          - local.md
      - Choosing a model:
          - explain.md
          - comparing.md
          - confirming.md
          - training-longer.md
          - export.md
      - With your framework:
          - frameworks.md
          - scikit-learn.md
          - keras-tuner.md
          - ask-and-tell.md
      - Algorithms:
          - search.md
          - schedulers.md
          - budget.md
          - pbt.md
          - objectives.md
          - own-searcher.md
          - own-scheduler.md
      - Watching and steering:
          - dashboard.md
          - timeline.md
          - callbacks.md
          - steering.md
      - Clusters and clouds:
          - workers.md
          - ssh.md
          - ray.md
          - slurm.md
          - kubernetes.md
          - vertex.md
          - azure-ml-jobs.md
          - storage.md
          - images.md
          - replicas.md
          - elastic.md
      - Launching a script:
          - cloud.md
          - clones.md
          - distribution.md
      - Coming from another tool:
          - optuna.md
          - ray-tune.md
          - wandb.md
          - azure-ml.md
          - batch-ai.md
          - tensorflow-cloud.md
  - Reference:
      - options.md
      - cli.md
      - rest.md
      - terms.md
      - Python API:
          - api.md
          - api-algorithms.md
          - api-integrations.md
          - api-cloud.md
      - The project:
          - compatibility.md
          - benchmarks.md
          - architecture.md
