#!/bin/sh
# What cluster/gcp.yaml needs in a project, once: an account for the head, one for the workers, and a registry.
# It is safe to run again, which helps if a new account is not yet known to the other services.
set -eu
usage="usage: gcp_setup.sh PROJECT BUCKET [REGION]"
project=${1:?$usage}
bucket=${2:?$usage}
region=${3:-us-central1}
export CLOUDSDK_CORE_PROJECT="$project"

# `ray up` gives the head the account of this name, and adds the roles that start and stop nodes.
accounts="ray-autoscaler-sa-v1 dist-rec-worker"

gcloud services enable artifactregistry.googleapis.com cloudresourcemanager.googleapis.com \
    compute.googleapis.com iam.googleapis.com

for account in $accounts; do
    gcloud iam service-accounts describe "$account@$project.iam.gserviceaccount.com" >/dev/null 2>&1 ||
        gcloud iam service-accounts create "$account"
done

gcloud artifacts repositories describe dist-rec --location="$region" >/dev/null 2>&1 ||
    gcloud artifacts repositories create dist-rec --location="$region" --repository-format=docker

for account in $accounts; do
    member="serviceAccount:$account@$project.iam.gserviceaccount.com"
    # objectAdmin lacks storage.buckets.get, which Ray Train and Tune need to create a folder.
    for role in roles/storage.objectAdmin roles/storage.legacyBucketReader; do
        gcloud storage buckets add-iam-policy-binding "gs://${bucket#gs://}" --member="$member" --role="$role"
    done
    gcloud artifacts repositories add-iam-policy-binding dist-rec --location="$region" \
        --member="$member" --role=roles/artifactregistry.reader
done
