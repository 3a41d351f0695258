# PPO settings that suit CartPole. Any argument of an RLlib config method can stand here.
lr: 3e-4
lambda: 0.95
num_epochs: 8
minibatch_size: 256
vf_clip_param: 10000
vf_loss_coeff: 0.01
model_config:
  fcnet_hiddens: [64, 64]
