# docker build --platform linux/amd64 -f cluster/Dockerfile -t YOUR_IMAGE .
#
# faiss-gpu is built for CUDA 12.6 and later 12.x, but pip's default torch is built for CUDA 13. So the base
# image and torch both take 12.6. Ray's and torch's versions are those of constraints.txt.
FROM rayproject/ray:2.61.0-py311-cu126

RUN pip install --no-cache-dir torch==2.13.0 --index-url https://download.pytorch.org/whl/cu126

COPY --chown=ray pyproject.toml constraints.txt README.md /home/ray/src/
COPY --chown=ray configs /home/ray/src/configs
COPY --chown=ray dist_rec /home/ray/src/dist_rec
# pip only warns when constraints.txt breaks a package of the base image, so those are upgraded by name. The old
# boto3 and pyOpenSSL cannot be imported beside our `cryptography`, and tensorboardX and gensim import boto3.
# The old grpcio-reflection, which Ray Serve uses, does not allow our protobuf.
RUN pip install --no-cache-dir --upgrade -c /home/ray/src/constraints.txt boto3 pyopenssl grpcio-reflection \
        faiss-gpu==1.15.1 "/home/ray/src[gpu,baselines,sentences,ray-serve]" \
    && python -c "import torch; assert torch.version.cuda == '12.6'"

# `ray up` mounts the token in this folder, which Docker would otherwise create for root.
RUN mkdir -p /home/ray/.ray
ENV RAY_USAGE_STATS_ENABLED=0

COPY --chown=ray cluster/check_image.sh /home/ray/src/
RUN sh /home/ray/src/check_image.sh
