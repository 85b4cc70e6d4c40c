site_name: hgru-gym
site_description: Reinforcement learning on session-aware recommenders
use_directory_urls: false  # so that site/index.html also opens from the disk
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md, CHANGELOG.md, hgru_gym, lightning_modules]

nav:
  - Home: index.md
  - Tutorials:
      - Train your own RL agent: tutorials/rl-agent.md
      - From a log to a server: tutorials/serving.md
      - Reproduce the thesis: tutorials/thesis.md
  - Training:
      - Data: data.md
      - Catalogue: catalogue.md
      - Training: training.md
      - Report: report.md
      - Logs and W&B: tracking.md
      - Tuning: tuning.md
      - Extending: extending.md
  - Environments:
      - Using the envs: environment.md
      - HGRU4REC-Boost-v0: envs/boost.md
      - HGRU4REC-Sim-v1: envs/sim.md
      - HGRU4REC-v0: envs/hgru4rec.md
      - HGRU4REC-Memory-v0: envs/memory.md
      - Simulator: simulator.md
      - Other RL libraries: libraries.md
  - Deploying:
      - Recommending: recommending.md
      - Serving: serving.md
      - Updating: updating.md
  - Background:
      - Method: method.md
      - Baselines: baselines.md
      - Results: results.md
      - Performance: performance.md
  - Reference:
      - Python API: reference/api.md
      - Settings: reference/settings.md
      - Lightning modules: reference/lightning.md
      - Commands: reference/commands.md
      - Code map: code.md
      - Changelog: changelog.md

theme:
  name: material
  font: false  # the theme would load its fonts from another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # Headings get the anchors that a git host gives them, so one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            extensions: ["docs/hooks.py:Reference"]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
