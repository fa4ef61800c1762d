"""Drawing pictures: samples, class images and the `sample` command."""
