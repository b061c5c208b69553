"""halfstep's backend for AWS Trainium, on either Neuron stack."""
