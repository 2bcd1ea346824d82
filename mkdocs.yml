site_name: Recloser
docs_dir: build/manual # `make docs` fills it.
exclude_docs: __pycache__
use_directory_urls: false

theme: readthedocs

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - README.md
      - docs/how-it-thinks.md
      - docs/tutorial.md
      - docs/adopting.md
      - docs/migrating.md
      - examples/README.md
  - Breakers:
      - docs/breaker.md
      - docs/settings.md
      - docs/families.md
      - docs/recipes.md
      - docs/testing.md
  - Clients:
      - docs/clients.md
      - docs/addresses.md
      - docs/http-clients.md
      - docs/databases.md
  - Web apps:
      - docs/starlette.md
      - docs/flask.md
      - docs/django.md
      - docs/frameworks.md
      - docs/http.md
  - Running it:
      - docs/deployment.md
      - docs/jobs.md
      - docs/operations.md
      - docs/incidents.md
      - docs/configuration.md
  - Measurements:
      - docs/performance.md
      - docs/scorecard.md
      - docs/load.md
  - Reference:
      - docs/api.md
      - docs/errors.md
      - docs/edge-cases.md
      - CHANGELOG.md
  - For contributors:
      - docs/architecture.md
      - docs/record.md
