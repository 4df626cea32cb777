"""zerod, standing in for DeepSpeed."""

from zerod.stand_in.modules import install

install()
