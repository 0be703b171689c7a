# What cluster/aws.yaml needs in an account, once: a role for the head, one for the workers, and a registry.
# aws cloudformation deploy --region us-west-2 --stack-name dist-rec --template-file cluster/aws_setup.yaml \
#     --capabilities CAPABILITY_NAMED_IAM --parameter-overrides Bucket=YOUR_BUCKET
AWSTemplateFormatVersion: "2010-09-09"
Description: Roles and an image registry for dist_rec's Ray cluster

Parameters:
  Bucket:
    Type: String
    Description: The name of an existing bucket for data and results, without s3://
    AllowedPattern: "[a-z0-9][a-z0-9.-]+"

Resources:
  Registry:
    Type: AWS::ECR::Repository
    Properties:
      RepositoryName: dist-rec

  NodePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: ListTheBucket
            Effect: Allow
            Action: [s3:GetBucketLocation, s3:ListBucket]
            Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}"}
          - Sid: ReadAndWriteItsObjects
            Effect: Allow
            Action: [s3:AbortMultipartUpload, s3:DeleteObject, s3:GetObject, s3:PutObject]
            Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}/*"}
          - Sid: LogInToTheRegistry
            Effect: Allow
            Action: [ecr:GetAuthorizationToken]
            Resource: "*"
          - Sid: PullTheImage
            Effect: Allow
            Action: [ecr:BatchCheckLayerAvailability, ecr:BatchGetImage, ecr:GetDownloadUrlForLayer]
            Resource: {"Fn::GetAtt": [Registry, Arn]}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: dist-rec-worker
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: [sts:AssumeRole]}
      ManagedPolicyArns: [{Ref: NodePolicy}]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: dist-rec-head
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: [sts:AssumeRole]}
      ManagedPolicyArns: [{Ref: NodePolicy}]
      Policies:
        - PolicyName: autoscale
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: StartWorkers
                Effect: Allow
                Action: [ec2:Describe*, ec2:RunInstances]
                Resource: "*"
              # Starting an instance that has a role needs this, and the role that Ray makes itself lacks it.
              - Sid: GiveThemTheirRole
                Effect: Allow
                Action: [iam:PassRole]
                Resource: {"Fn::GetAtt": [WorkerRole, Arn]}
              - Sid: TagThemAsTheyStart
                Effect: Allow
                Action: [ec2:CreateTags]
                Resource: "*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Sid: ManageOnlyRayNodes
                Effect: Allow
                Action: [ec2:CreateTags, ec2:StartInstances, ec2:StopInstances, ec2:TerminateInstances]
                Resource: "*"
                Condition: {"Null": {"ec2:ResourceTag/ray-cluster-name": "false"}}
              - Sid: RequestTheAccountsFirstSpotInstance
                Effect: Allow
                Action: [iam:CreateServiceLinkedRole]
                Resource: "*"
                Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: dist-rec-worker
      Roles: [{Ref: WorkerRole}]

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: dist-rec-head
      Roles: [{Ref: HeadRole}]
