# `gcloud builds submit --tag` takes no build arguments, so the image is built from this file (docs/dataflow.md).
steps:
  - name: gcr.io/cloud-builders/docker
    args: [build, --build-arg, "PYTHON_VERSION=${_PYTHON}", --tag, "${_IMAGE}", .]
images: ["${_IMAGE}"]
substitutions:
  _PYTHON: "3.11"
options:
  logging: CLOUD_LOGGING_ONLY # a build under its own service account cannot use the default logs bucket
