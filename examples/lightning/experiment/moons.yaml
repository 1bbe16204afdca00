# @package _global_
model:
  _target_: moons.Classifier
  width: 32
data:
  _target_: moons.Moons
epochs: 10
