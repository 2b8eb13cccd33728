"""What lies behind `torchkeel.linalg`. `import torchkeel` loads none of this."""
